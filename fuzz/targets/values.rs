#![no_main]

hayase_fuzz::target!(VALUES);
