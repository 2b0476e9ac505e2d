//! Tests that run the compiler: strict lints, and projects outside this repository.

mod outside;
mod pedantic;

#[test]
fn the_smallest_whole_program_is_fifteen_lines_and_is_in_the_readme() {
    let program = include_str!("../../examples/minimal.rs");
    assert!(program.lines().count() <= 15);
    assert!(include_str!("../../README.md").contains(program));
}
