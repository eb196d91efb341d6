"""The C++ operators' backend, and the sparse products that they share."""
