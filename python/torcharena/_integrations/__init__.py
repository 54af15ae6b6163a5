"""The integrations with other libraries, and what they share."""
