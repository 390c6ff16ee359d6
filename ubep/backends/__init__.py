"""The native libraries and their one binding. Nothing here is public."""
