//! Black-box tests of the built plugin. They judge by packets, exit codes and printed JSON.

mod stand_ins;
