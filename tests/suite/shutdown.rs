//! Stopping on a signal.

use crate::site::*;
use jobs::State;
use rig::{contracts, until};

#[tokio::test]
async fn a_signal_stops_claims_and_lets_running_jobs_finish() {
    for signal in [rig::Process::terminate, rig::Process::interrupt] {
        let site = Site::new().await;
        let mut worker = site.worker("--grace 1h");
        site.gated("running").await;
        says(&worker, "start running").await;
        signal(&worker);
        says(&worker, "stopping").await;
        let late = site.quick("late").await;
        site.open("running", "pass");
        assert!(worker.exit().await.success());
        let stats = site.stats().await;
        assert_eq!((stats.succeeded, stats.running, stats.workers), (1, 0, 0));
        assert_eq!(late.status().await.unwrap(), State::Ready);
    }
}

#[tokio::test]
async fn what_outlasts_the_grace_time_is_handed_back_at_no_cost() {
    for (grace, signals) in [("4s", 1), ("1h", 2)] {
        let site = Site::new().await;
        let mut worker = site.worker(&format!("--grace {grace}"));
        let job = site.gated("async").await;
        contracts::grind("blocking".into(), site.gate("async")).enqueue().await.unwrap();
        until!(count(&[&worker], "start ") == 2);
        for _ in 0..signals {
            worker.terminate();
            says(&worker, "stopping").await;
        }
        assert!(worker.exit().await.success());
        // The handler saw the signal and returned `Ok`, which must not count as a success.
        assert_eq!(count(&[&worker], "cancelled async"), 1);
        let info = job.info().await.unwrap().unwrap();
        assert_eq!((info.state(), info.failures(), info.crashes()), (State::Ready, 0, 0));

        let next = site.worker("");
        site.open("async", "pass");
        site.settles_at(2).await;
        assert_eq!(count(&[&next], "start async 1") + count(&[&next], "start blocking 1"), 2);
    }
}

#[tokio::test]
async fn jobs_that_fail_around_the_deadline_leave_one_copy_each() {
    let site = Site::new().await;
    let mut worker = site.worker("--grace 400ms");
    for n in 0..100 {
        site.gated(&n.to_string()).await;
    }
    until!(count(&[&worker], "start ") == 100);
    worker.terminate();
    for n in 0..100 {
        site.open(&n.to_string(), "fail");
        tokio::time::sleep(std::time::Duration::from_millis(3)).await;
    }
    worker.exit().await;
    assert_eq!(crate::audit::audit(&mut site.server.connection(), "default").len(), 100);
    let stats = site.stats().await;
    assert_eq!((stats.failed, stats.succeeded), (stats.scheduled, 0));
}

#[tokio::test]
async fn with_redis_down_the_worker_still_exits() {
    let mut site = Site::on(rig::Server::durable()).await;
    let mut busy = site.worker("--grace 1s --lease 1s");
    site.gated("job").await;
    says(&busy, "start job").await;
    let mut idle = site.worker("--grace 1h");
    until!(site.stats().await.workers == 2);
    site.server.kill();
    for worker in [&mut busy, &mut idle] {
        worker.terminate();
        assert!(worker.exit().await.success());
    }
    says(&busy, "stopped without reaching the store").await;

    site.server.restart();
    site.open("job", "pass");
    let _next = site.worker("--lease 1s");
    site.settles_at(1).await;
}
