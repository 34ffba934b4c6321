//! The test rig, and black-box tests of the built binaries.
