"""What keeps a program from hanging: deadlock checks, Ctrl-C, exit and fork."""
