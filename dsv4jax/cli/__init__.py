"""What the commands share: their flags and command lines, and how the server starts and stops."""
