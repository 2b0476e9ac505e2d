//! The public API, which is kept for good: lines may be added to `api.txt`, and none may go.
//! `UPDATE_SNAPSHOTS=yes` rewrites that file.

use crate::{cargo, repository, run, target};

#[test]
fn the_public_api_is_the_one_on_record() {
    let here = repository().join("tests/builds");
    let mut doc = cargo("doc --workspace --no-deps --locked");
    doc.current_dir(repository()).env("RUSTDOC", here.join("unstable-rustdoc"));
    run(doc.env("RUSTDOCFLAGS", "-Z unstable-options --output-format json")).unwrap();

    // The first only names what it takes from the others.
    let items = ["jobs", "jobs_core", "jobs_web"].map(|name| {
        let api = public_api::Builder::from_rustdoc_json(target().join(format!("doc/{name}.json")));
        api.omit_blanket_impls(true).build().unwrap().to_string()
    });
    // A type loses these to any private field, and no program here could depend on them.
    let incidental =
        ["::Freeze for", "UnwindSafe for", "::UnsafeUnpin for", "::StructuralPartialEq for"];
    let all = items.concat();
    let lines = all.lines().filter(|line| !incidental.iter().any(|it| line.contains(it)));
    let api = String::from_iter(lines.map(|line| format!("{line}\n")));
    snapshot_testing::assert_eq_or_update(api, here.join("api.txt"));
}
