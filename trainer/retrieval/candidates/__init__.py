"""Candidate sources: fitted models that propose items for a history."""
