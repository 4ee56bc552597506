"""Search over recipe keys. Each trial is an ordinary run in a folder of its own."""
