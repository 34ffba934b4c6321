//! The manual stays true: its examples load or run, and what it names exists.

mod commands;
mod contributing;
mod examples;
mod links;
mod page;
