//! CNI configs, results and chains, as berth reads and writes them.
