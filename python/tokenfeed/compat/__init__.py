"""Other projects' loaders, with their names, arguments and order, on tokenfeed's core."""
