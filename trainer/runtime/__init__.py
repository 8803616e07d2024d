"""The machine, the ranks and the installed packages."""
