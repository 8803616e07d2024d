"""What a server remembers between requests: users' events, and changes to items."""
