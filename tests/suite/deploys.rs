//! Two builds of one program, sharing a queue.

use crate::app::{assert_has, errors, reaches};
use crate::site::*;
use jobs::State;
use rig::{contracts, until};

#[tokio::test]
async fn queued_jobs_survive_compatible_changes() {
    let site = Site::new().await;
    contracts::evolving(1, "two".into(), true, 4).enqueue().await.unwrap();
    contracts::versioned().enqueue().await.unwrap();
    let next = site.spawn(NEXT, "");
    says(&next, "evolved 1 two None true 0 7").await;
    site.settles_at(2).await;
}

#[tokio::test]
async fn what_an_old_build_does_not_know_waits_for_a_new_one() {
    let site = Site::new().await;
    let old = site.worker("--lease 1s");
    let cases = [
        ("brand_new", "a worker that can take job `brand_new`"),
        (
            r#"nothing {"number":1,"text":"","extra":true}"#,
            "a worker whose `nothing` knows the argument `extra`",
        ),
        ("versioned", "a worker that has version 2 of `versioned`"),
    ];
    for (call, need) in cases {
        let job = site.client.job(site.run(NEXT, &format!("enqueue {call}")).parse().unwrap());
        let info = reaches(&job, State::Waiting).await;
        assert_has(info.waiting_for().unwrap(), need);
        assert_eq!(info.failures(), 0);
        assert_has(site.run(WORKER, "stats"), &format!("default: 1 waiting for {need}"));
        says(&old, need).await;
    }

    // No spinning: while several renewals go by, nothing is claimed.
    site.renewals(2).await;
    let claims = site.server.calls("lpop");
    site.renewals(6).await;
    assert_eq!(site.server.calls("lpop"), claims);

    let next = site.spawn(NEXT, "");
    site.settles_at(3).await;
    until!(
        ["brand_new\n", "nothing true\n", "versioned 2\n"].map(|text| count(&[&next], text))
            == [1; 3]
    );
}

#[tokio::test]
async fn a_payload_that_cannot_be_decoded_is_kept_for_a_retry_after_the_fix() {
    let site = Site::new().await;
    let job = contracts::mistyped(250).enqueue().await.unwrap();
    let mut broken = site.spawn(NEXT, "");
    let info = reaches(&job, State::Dead).await;
    assert_has(
        errors(&info)[0],
        "cannot decode the payload: argument `amount`: invalid type: integer `250`",
    );
    broken.terminate();
    broken.exit().await;
    job.retry().await.unwrap();
    says(&site.worker(""), "mistyped 250").await;
}

#[tokio::test]
async fn old_payloads_are_migrated_and_a_failure_to_keeps_them() {
    let site = Site::new().await;
    let refund = contracts::charge(-1.0, "41".into()).enqueue().await.unwrap();
    contracts::charge(19.99, "42".into()).enqueue().await.unwrap();
    site.run(NEXT, r#"enqueue charge {"cents":5,"card":43}"#);
    let next = site.spawn(NEXT, "");
    says(&next, "charge 1999 to 42").await;
    says(&next, "charge 5 to 43").await;
    assert_has(
        errors(&reaches(&refund, State::Dead).await)[0],
        "cannot migrate from version 1: a refund is no charge",
    );
    assert_eq!(refund.args().await.unwrap().dollars, -1.0);
}

#[tokio::test]
async fn check_names_all_that_a_deploy_would_strand() {
    let site = Site::new().await;
    let day = std::time::Duration::from_hours(24);
    contracts::evolving(1, "two".into(), true, 4).enqueue().await.unwrap();
    contracts::charge(1.0, "42".into()).enqueue_in(day).await.unwrap();
    assert_eq!(
        site.run(NEXT, "check"),
        "Checked 2 jobs, 1 through `migrate`. Nothing would be stranded.\n"
    );

    jobs::enqueue_all((0..300).map(contracts::mistyped)).await.unwrap();
    contracts::nothing(1, String::new())
        .schedule("nightly", jobs::Schedule::every(day))
        .await
        .unwrap();
    contracts::charge(-1.0, "42".into()).enqueue().await.unwrap();
    contracts::versioned().queue("gone").enqueue().await.unwrap();
    site.quick("a").await;
    let check = |program, flags: &str| {
        let output =
            command(program, &site.server.url(), &format!("check {flags}")).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        text(&output)
    };
    let (report, verdict) = check(NEXT, "");
    for part in [
        "`mistyped`: argument `amount`: invalid type: integer",
        "300 jobs in queue `default` would be stranded",
        "`nothing`: argument `extra`: it is missing",
        "such as schedule `nightly`",
        "`charge`: cannot migrate from version 1",
        "`versioned`: no job of this build names that queue",
        "`pass`: this build has no handler of that name",
    ] {
        assert_has(&report, part);
    }
    assert_eq!(verdict, "error: this build would strand 304 jobs\n");
    let narrowed: serde_json::Value =
        serde_json::from_str(&check(NEXT, "--json -q default --ignore pass").0).unwrap();
    assert_eq!(narrowed["stranded"], 302);

    // The way back is checked too.
    site.run(NEXT, "enqueue versioned");
    site.run(NEXT, r#"enqueue nothing {"number":1,"text":"","extra":true}"#);
    let report = check(WORKER, "").0;
    assert_has(&report, "it is of version 2, and this build has version 1");
    assert_has(&report, "`nothing`: this build does not know its argument `extra`");
    assert_eq!(site.stats().await.ready, 305, "checking changes nothing");
}

#[tokio::test]
async fn check_reads_past_an_input_that_does_not_exist_yet() {
    let site = Site::new().await;
    let mut flow = jobs::Flow::new();
    let number = flow.add(contracts::counted::with());
    flow.add(contracts::billed::with(number, "4111".to_string()));
    flow.enqueue().await.unwrap();
    let check = |flags| command(NEXT, &site.server.url(), flags).output().unwrap();
    let report = text(&check("check --queue default:3 --ignore counted")).0;
    assert_has(&report, "`billed`: argument `card`: its value, which is redacted, does not fit");
    assert!(!report.contains("4111"), "{report}");
    assert_eq!(check("check --queue defualt").status.code(), Some(3));
}
