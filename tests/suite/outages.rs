//! A network or a Redis that fails under a worker.

use crate::app::{App, assert_has, say};
use crate::site::*;
use jobs::{ErrorKind, State, Stored};
use rig::{Process, Proxy, Server, Trap, contracts, until};

fn worker_behind_proxy(site: &Site, flags: &str) -> (Process, Proxy) {
    let proxy = Proxy::to(site.server.port());
    (Process::spawn(&mut command(WORKER, &proxy.url(), flags)), proxy)
}

#[tokio::test]
async fn a_lost_reply_to_a_claim_has_one_effect() {
    let site = Site::new().await;
    site.quick("a").await;
    let proxy = Proxy::to(site.server.port());
    proxy.trap("demand", Trap::SwallowReply);
    let worker = Process::spawn(&mut command(WORKER, &proxy.url(), "--lease 1h"));
    site.settles_at(1).await;
    assert_eq!((proxy.sprung(), count(&[&worker], "start a")), (1, 1));
}

#[tokio::test]
async fn an_idle_worker_has_sent_its_claim_and_gets_the_job_if_the_reply_is_lost() {
    let site = Site::new().await;
    let proxy = Proxy::to(site.server.port());
    let worker = Process::spawn(
        command(WORKER, &proxy.url(), "--lease 1h").env("TOKIO_WORKER_THREADS", "2"),
    );
    site.quick("first").await;
    site.settles_at(1).await;
    until!(site.server.info("blocked_clients") == Some(1));
    proxy.silence();
    site.quick("a").await;
    until!(site.stats().await.running == 1);
    proxy.cut();
    proxy.heal();
    site.settles_at(2).await;
    assert_eq!(count(&[&worker], "start a"), 1);
}

#[tokio::test]
async fn a_lost_reply_to_a_settle_has_one_effect_after_the_job_is_claimed_anew() {
    let site = Site::new().await;
    let (first, proxy) = worker_behind_proxy(&site, "--lease 1h");
    let job = contracts::pass("a".into(), Some(site.gate("a"))).retries(0).enqueue().await.unwrap();
    says(&first, "start a").await;
    proxy.trap("told to fail", Trap::SwallowReplyThenCut);
    site.open("a", "fail");
    until!(proxy.sprung() == 1);

    std::fs::remove_file(site.gate("a")).unwrap();
    job.retry().await.unwrap();
    let second = site.worker("--concurrency 1");
    says(&second, "start a").await;
    proxy.heal();
    site.quick("b").await;
    says(&first, "end b").await;
    until!(site.stats().await.succeeded == 1);
    assert_eq!((job.status().await.unwrap(), site.stats().await.failed), (State::Running, 1));
    site.open("a", "pass");
    site.settles_at(2).await;
}

#[tokio::test]
async fn acknowledgements_are_retried_until_they_get_through() {
    let site = Site::new().await;
    let (worker, proxy) = worker_behind_proxy(&site, "");
    proxy.trap("outcomes", Trap::DropRequest);
    site.quick("a").await;
    // With the pauses between them, this many tries take about five seconds.
    until!(proxy.sprung() >= 34);
    assert_eq!(site.stats().await.running, 1);
    proxy.heal();
    site.settles_at(1).await;
    assert_eq!(count(&[&worker], "start a"), 1);
}

#[tokio::test]
async fn a_silent_network_is_noticed() {
    let site = Site::new().await;
    let (worker, proxy) = worker_behind_proxy(&site, "");
    site.quick("before").await;
    site.settles_at(1).await;
    proxy.silence();
    says(&worker, "did not answer in time").await;
    proxy.heal();
    site.quick("after").await;
    site.settles_at(2).await;
    says(&worker, "the store answers again").await;
}

#[tokio::test]
async fn an_outage_longer_than_the_lease_causes_no_stampede() {
    for freeze in [false, true] {
        let mut site = Site::on(Server::durable()).await;
        let workers = [(); 3].map(|()| site.worker("--lease 2s --concurrency 1"));
        let workers = workers.each_ref();
        for tag in ["a", "b", "c"] {
            contracts::pass(tag.into(), Some(site.gate("all"))).enqueue().await.unwrap();
        }
        until!(count(&workers, "start ") == 3);
        // Each has now reached the partition for a whole lease, and may recover.
        site.renewals(3 * 8).await;

        let lapsed = std::time::Instant::now() + std::time::Duration::from_millis(2100);
        if freeze {
            site.server.process().freeze()
        } else {
            site.server.kill()
        }
        until!(count(&workers, "trying again") >= 3 && std::time::Instant::now() > lapsed);
        if freeze {
            site.server.process().thaw()
        } else {
            site.server.restart()
        }

        site.renewals(3 * 8).await;
        site.open("all", "pass");
        site.settles_at(3).await;
        assert_eq!((count(&workers, "start "), count(&workers, "lost the lease")), (3, 0));
    }
}

#[tokio::test]
async fn a_worker_carries_on_with_a_server_that_lost_everything() {
    let mut site = Site::new().await;
    let worker = site.worker("--lease 1s");
    site.gated("forgotten").await;
    says(&worker, "start forgotten").await;
    site.server.restart();
    says(&worker, "cancelled forgotten").await;
    until!(site.client.stats().await.unwrap().len() == 1);
    site.quick("new").await;
    site.settles_at(1).await;
}

#[tokio::test]
async fn a_worker_waits_out_a_demotion() {
    let (site, other) = (Site::new().await, Server::start());
    let worker = site.worker("--lease 1s");
    until!(site.stats().await.workers == 1);
    other.process().freeze();
    site.server.run::<()>(&format!("REPLICAOF 127.0.0.1 {}", other.port()));
    says(&worker, "is not ready").await;
    site.server.run::<()>("REPLICAOF NO ONE");
    site.quick("after").await;
    site.settles_at(1).await;
}

#[tokio::test]
async fn a_full_server_refuses_enqueues_and_can_be_drained() {
    let site = Site::new().await;
    site.open("fails", "fail");
    let failing = site.gated("fails").await;
    jobs::enqueue_all((0..3000).map(|n| contracts::nothing(n, "x".repeat(100)))).await.unwrap();
    // Less than an empty server needs, so it stays full throughout.
    site.server.run::<()>("CONFIG SET maxmemory 100kb");

    let error = contracts::nothing(0, String::new()).enqueue().await.unwrap_err();
    assert_eq!((error.kind(), error.stored()), (ErrorKind::Refused, Stored::No));
    assert_has(&error, "is out of memory");
    let mut worker = site.worker("");
    until!(site.stats().await.succeeded == 3000);
    assert_eq!(crate::app::reaches(&failing, State::Scheduled).await.failures(), 1);
    worker.terminate();
    worker.exit().await;
    assert_eq!(site.stats().await.workers, 0);
    failing.delete().await.unwrap();

    site.server.run::<()>("CONFIG SET maxmemory 0");
    site.settles_at(3000).await;
    assert_eq!(error.resend().await.unwrap(), 1);
}

#[tokio::test]
async fn an_evicting_policy_is_warned_of_and_a_missing_body_is_reported() {
    let site = Site::on(Server::with(&["--maxmemory-policy", "allkeys-lru"])).await;
    let evicted = site.quick("evicted").await;
    site.server.run::<()>("DEL jobs:{default.0}:bodies");
    site.quick("whole").await;
    let worker = site.worker("");
    site.settles_at(1).await;
    says(&worker, "maxmemory-policy allkeys-lru, so it deletes jobs").await;
    says(&worker, &format!("its body was deleted or evicted from the store id={}", evicted.id()))
        .await;
}

#[tokio::test]
async fn many_deaths_stay_within_retention_and_are_counted() {
    let site = Site::new().await;
    let queue = site.client.queue("default").unwrap();
    queue.set_keep_dead(100, std::time::Duration::MAX).await.unwrap();
    assert_eq!(queue.settings().await.unwrap().keep_dead().0, 100);
    site.open("fails", "fail");
    let calls =
        (0..10_000).map(|_| contracts::pass("x".into(), Some(site.gate("fails"))).retries(0));
    jobs::enqueue_all(calls).await.unwrap();
    let worker = site.worker("");
    until("all have failed", async || {
        let stats = site.stats().await;
        assert!(stats.dead <= 100);
        (stats.failed == 10_000).then_some(())
    })
    .await;
    assert_eq!(site.stats().await.dropped, 9900);
    assert_eq!(crate::audit::audit(&mut site.server.connection(), "default").len(), 100);
    says(&worker, "oldest dead jobs, as the queue's retention says").await;
}

#[tokio::test]
async fn a_key_of_the_wrong_type_is_a_clear_error() {
    let app = App::redis().await;
    app.server().run::<()>("SET jobs:{default.0}:bodies oops");
    assert_has(say("x".into()).enqueue().await.unwrap_err(), "WRONGTYPE");
}

#[tokio::test]
async fn claims_that_come_back_with_an_old_snapshot_are_recovered() {
    let mut site = Site::new().await;
    let worker = site.worker("--lease 1s");
    site.gated("a").await;
    says(&worker, "start a").await;
    site.server.run::<()>("SAVE");
    site.open("a", "pass");
    site.settles_at(1).await;
    // The worker has the answer once a later job has gone through too.
    site.quick("b").await;
    site.settles_at(2).await;
    site.server.restart();
    site.settles_at(1).await;
    assert_eq!(count(&[&worker], "start a"), 2);
}
