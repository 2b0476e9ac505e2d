//! What the compiler says of mistakes in `#[job]`.

/// `TRYBUILD=overwrite` rewrites the expected messages.
#[test]
fn each_mistake_gives_one_error_at_the_users_token() {
    trybuild::TestCases::new().compile_fail("cases/*.rs");
    for entry in std::fs::read_dir("cases").unwrap() {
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
