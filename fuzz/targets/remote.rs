#![no_main]

hayase_fuzz::target!(REMOTE);
