"""What `tokenmill bench` is made of. Nothing here is public: use the command."""
