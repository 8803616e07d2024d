"""Labels are the part of a task that needs no model: they check the label column and encode it as numbers."""
