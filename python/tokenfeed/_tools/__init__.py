"""What the commands do. They return their results, and _cli prints them."""
