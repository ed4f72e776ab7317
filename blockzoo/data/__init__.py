"""From files of text and chats to packed, corrupted batches."""
