"""From text, chats, preference pairs and proteins to a dataset."""
