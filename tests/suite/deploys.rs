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
