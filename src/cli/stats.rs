//! `stats`: each queue's jobs, counted by state.

use super::{Outcome, print};
use crate::{Client, QueueStats};

const COLUMNS: [&str; 8] =
    ["READY", "SCHEDULED", "WAITING", "RUNNING", "DEAD", "SUCCEEDED", "FAILED", "WORKERS"];

pub(super) async fn run(client: &Client, json: bool) -> Outcome {
    #[derive(serde::Serialize)]
    struct All {
        queues: Vec<QueueStats>,
    }
    let queues = client.stats().await?;
    if json {
        return print(serde_json::to_string(&All { queues })?);
    }
    if queues.is_empty() {
        return print(format_args!("No queue has been used yet ({}).", client.store().address()));
    }

    let width = queues.iter().map(|queue| queue.name.len()).fold("QUEUE".len(), usize::max);
    let row = |name: &str, cells: [String; 8]| {
        print(cells.iter().fold(format!("{name:width$}"), |row, cell| format!("{row} {cell:>10}")))
    };
    row("QUEUE", COLUMNS.map(String::from))?;
    for q in &queues {
        let counts =
            [q.ready, q.scheduled, q.waiting, q.running, q.dead, q.succeeded, q.failed, q.workers];
        row(&q.name, counts.map(|count| count.to_string()))?;
    }
    for queue in &queues {
        if queue.paused {
            print(format_args!("{}: paused", queue.name))?;
        } else if queue.workers == 0 && queue.ready > 0 {
            print(format_args!("{}: no worker serves this queue", queue.name))?;
        }
        for (need, count) in queue.waiting_for() {
            print(format_args!("{}: {count} waiting for {need}", queue.name))?;
        }
    }
    Ok(())
}
