"""Reading config files and the fields of an entry, as this host spells them."""
