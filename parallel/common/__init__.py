"""What both processes share: specs, settings, layouts, errors and reports."""
