"""What may be seen and called. Rules from config files and from options meet here, with no I/O."""
