"""Raw logs of (user, item, time): histories, negatives and splits."""
