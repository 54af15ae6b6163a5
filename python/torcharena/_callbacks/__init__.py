"""What the extension calls to build errors and warnings. It never imports the public API."""
