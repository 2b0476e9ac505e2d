//! Tests that run the compiler: mistakes in `#[job]`, and projects outside this repository.

mod outside;
mod pedantic;

/// `TRYBUILD=overwrite` rewrites the expected messages.
#[test]
fn each_mistake_gives_one_error_at_the_users_token() {
    trybuild::TestCases::new().compile_fail("builds/mistakes/*.rs");
    for entry in std::fs::read_dir("builds/mistakes").unwrap() {
        let path = entry.unwrap().path();
        if path.extension().unwrap() == "stderr" {
            let said = std::fs::read_to_string(&path).unwrap();
            let reports = said
                .lines()
                .filter(|line| line.starts_with("error") || line.starts_with("warning"));
            assert_eq!(reports.count(), 1, "{}", path.display());
        }
    }
}

#[test]
fn the_smallest_whole_program_is_fifteen_lines_and_is_in_the_readme() {
    let program = include_str!("../../examples/minimal.rs");
    assert!(program.lines().count() <= 15);
    assert!(include_str!("../../README.md").contains(program));
}
