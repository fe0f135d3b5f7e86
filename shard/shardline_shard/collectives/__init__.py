"""How a group's ranks find each other, and then sum and gather."""
