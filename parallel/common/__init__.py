"""What both processes share: specs, layouts, errors, reports, and the messages with their encoding."""
