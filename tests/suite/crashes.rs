//! Workers that die, freeze or wedge.

use crate::app::{assert_has, errors, reaches};
use crate::site::*;
use jobs::State;
use rig::{Process, contracts, until};
use std::time::Duration;

/// A worker's identity is random: neither its host name nor its pid is stored anywhere.
#[tokio::test]
async fn killing_one_of_two_workers_repeats_only_its_jobs() {
    let site = Site::new().await;
    let flags = "--lease 2s --concurrency 2";
    let mut doomed = site.worker(flags);
    let jobs = [site.gated("a").await, site.gated("b").await];
    until!(count(&[&doomed], "start ") == 2);
    let survivor = site.worker(flags);
    site.gated("c").await;
    says(&survivor, "start c").await;

    doomed.kill();
    says(&survivor, "went silent count=2").await;
    assert_eq!(jobs[0].info().await.unwrap().unwrap().crashes(), 1);
    ["a", "b", "c"].iter().for_each(|tag| site.open(tag, "pass"));
    site.settles_at(3).await;
    assert_eq!(
        ["start a 1", "start b 1", "start c 1"].map(|text| count(&[&survivor], text)),
        [1; 3]
    );
}

#[tokio::test]
async fn a_service_without_the_handler_recovers_the_job_for_one_that_has_it() {
    let site = Site::new().await;
    let mut owner = site.worker("--lease 1s");
    let job = site.gated("a").await;
    says(&owner, "start a").await;
    let _stranger = site.spawn(NEXT, "--lease 1s");
    owner.kill();
    assert_eq!(reaches(&job, State::Waiting).await.failures(), 0);
    site.open("a", "pass");
    let _owner = site.worker("");
    site.settles_at(1).await;
}

#[tokio::test]
async fn a_frozen_worker_is_refused_and_rejoins() {
    let site = Site::new().await;
    let frozen = site.worker("--lease 1s");
    // A blocking job cannot be stopped, so it does come back with a late result.
    let job = contracts::grind("late".into(), site.gate("late")).enqueue().await.unwrap();
    site.gated("async").await;
    until!(count(&[&frozen], "start ") == 2);
    frozen.freeze();
    let mut other = site.worker("--lease 2s");
    until!(count(&[&other], "start ") == 2);
    other.freeze();

    site.open("late", "fail");
    frozen.thaw();
    says(&frozen, "end late").await;
    site.open("late", "pass");
    says(&frozen, "lost the lease").await;
    says(&frozen, "cancelled async").await;
    site.open("async", "pass");
    other.kill();
    site.settles_at(2).await;
    assert_eq!((site.stats().await.failed, job.status().await.unwrap()), (0, State::Unknown));
}

#[tokio::test]
async fn long_and_thread_blocking_jobs_run_once() {
    let site = Site::new().await;
    // With one thread, the hog stops the whole runtime.
    let hogged = Process::spawn(
        command(WORKER, &site.server.url(), "--lease 1s").env("TOKIO_WORKER_THREADS", "1"),
    );
    site.gated("long").await;
    says(&hogged, "start long").await;
    contracts::hog("hog".into(), site.gate("long")).enqueue().await.unwrap();
    says(&hogged, "start hog").await;
    let other = site.worker("--lease 1s");
    // Ten leases, of six renewals for each of two workers.
    site.renewals(10 * 6 * 2).await;
    site.open("long", "pass");
    site.settles_at(2).await;
    assert_eq!(count(&[&hogged, &other], "start "), 2);
}

#[tokio::test]
async fn a_wedged_worker_lets_go() {
    let site = Site::new().await;
    let wedged = Process::spawn(
        command(WORKER, &site.server.url(), "--lease 500ms").env("TOKIO_WORKER_THREADS", "1"),
    );
    site.gated("innocent").await;
    says(&wedged, "start innocent").await;
    let hog = contracts::hog("hog".into(), site.gate("never")).timeout(Duration::from_millis(10));
    let hog = hog.enqueue().await.unwrap();
    says(&wedged, "far past its timeout").await;

    reaches(&hog, State::Ready).await;
    hog.delete().await.unwrap();
    site.open("innocent", "pass");
    let _other = site.worker("");
    site.settles_at(1).await;
}

#[tokio::test]
async fn a_job_that_kills_the_process_ends_dead_and_its_neighbours_do_not() {
    let site = Site::new().await;
    // The neighbours are held until all have been in two crashes, and are suspects too.
    let poison = contracts::poison().enqueue().await.unwrap();
    let neighbours = (0..5).map(|n| contracts::pass(n.to_string(), Some(site.gate("all"))));
    jobs::enqueue_all(neighbours).await.unwrap();
    let (mut worker, mut crashes) = (site.worker("--lease 300ms"), 0);
    until("the poison is dead", async || {
        if worker.exited().is_some() {
            crashes += 1;
            worker = site.worker("--lease 300ms");
        }
        if crashes >= 2 {
            site.open("all", "pass");
        }
        (poison.status().await.unwrap() == State::Dead).then_some(())
    })
    .await;
    site.settles_at(5).await;
    assert_eq!((crashes, site.stats().await.dead), (5, 1));
    assert_has(errors(&poison.info().await.unwrap().unwrap())[0], "5 workers in a row were lost");
    says(&worker, "is dead").await;
}

#[tokio::test]
async fn a_blocking_job_that_never_returns_ends_dead_even_with_one_worker() {
    let site = Site::new().await;
    let _worker = site.worker("--lease 200ms");
    let stuck =
        contracts::grind("stuck".into(), site.gate("never")).timeout(Duration::from_millis(10));
    assert_eq!(reaches(&stuck.enqueue().await.unwrap(), State::Dead).await.crashes(), 5);
}
