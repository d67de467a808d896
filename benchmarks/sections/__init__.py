"""One module for each section, whose `measure` takes the setting and returns a report."""
