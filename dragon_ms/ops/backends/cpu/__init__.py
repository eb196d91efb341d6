"""The C++ operators' binding, and the sparse products that they share."""
