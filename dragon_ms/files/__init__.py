"""What every package needs of the disk: atomic writes, the user's cache, and the kind of a file."""
