"""What moves the bytes. A back end is given checked arguments, and serves one group on one device."""
