"""The two kinds of job: labelled rows, and the next item of a log. All that differs between them is here."""
