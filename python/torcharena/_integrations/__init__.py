"""What the integrations with other libraries share. They use the public API alone."""
