"""What every other package uses: errors, checks of arguments, and help with threads and forks."""
