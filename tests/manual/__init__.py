"""The examples of the manual, run as a reader would run them. A file for each page."""
