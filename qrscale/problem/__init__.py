"""Arrays, frames and files, turned into a checked and conditioned problem."""
