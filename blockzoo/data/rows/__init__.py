"""What a row of data holds: a chat, a completion or a document, brought into one checked form."""
