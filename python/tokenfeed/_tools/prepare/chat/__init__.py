"""From a record's list of messages to text in which only the assistant's words have loss."""
