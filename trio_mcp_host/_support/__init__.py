"""Small aids that several layers share."""
