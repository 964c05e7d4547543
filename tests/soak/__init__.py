"""A long, light load under which a broker must not grow."""
