//! The cluster image and the controller's decisions. No I/O.
