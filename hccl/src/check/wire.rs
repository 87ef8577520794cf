//! Carries the check's own messages, ahead of the call that they describe.

use std::sync::mpsc;
use std::time::Instant;

use ascend_tensor::Event;

use crate::Result;
use crate::buffer::Buffer;
use crate::endpoint::{Endpoint, WarmPrograms};
use crate::plan::{Plan, RECV, SEND};
use crate::program::{Function, Program};

/// What this rank sends. Its answers come back one after another, in one run of bytes.
pub(super) enum Post {
    /// Every rank sends one of this length, and gets them all, by rank.
    ToAll(Vec<u8>),
    /// Each peer, its message, and the length of its answer.
    ToPeers(Vec<(usize, Vec<u8>, usize)>),
}

pub(crate) struct Wire<'a> {
    pub(crate) endpoint: &'a Endpoint,
    pub(crate) warm: &'a mut WarmPrograms,
    pub(crate) operation: &'static str,
    pub(crate) deadline: Instant,
}

impl Wire<'_> {
    /// Waits for the answers.
    pub(super) fn ask(&mut self, post: Post) -> Result<Vec<u8>> {
        let (sender, answers) = mpsc::sync_channel(1);
        let keep = move |answer: &[u8]| {
            let _ = sender.send(answer.to_vec());
            Ok(())
        };
        let event = self.queue(post, keep)?;
        self.endpoint.identity.wait(self.operation, &event)?;
        Ok(answers.try_recv().unwrap_or_default())
    }

    /// Fails the stream, once the answers have come, if `judge` refuses them.
    pub(super) fn queue(
        &mut self,
        post: Post,
        judge: impl FnOnce(&[u8]) -> Result<()> + Send + 'static,
    ) -> Result<Event> {
        let Self { endpoint, operation, .. } = *self;
        let judge = |answer: &[u8]| judge(answer).map_err(|error| error.to_string());
        let timeout = self.deadline.saturating_duration_since(Instant::now());
        let (submission, mut program) =
            (endpoint.stream.begin(operation, timeout)?, Program::default());
        let mut plan = Plan::new(endpoint, submission, &mut program);
        match post {
            Post::ToAll(message) => {
                let gather = |plan: &mut Plan<'_, '_>, sent, answers| {
                    plan.collective(Function::AllGather, sent, answers)
                };
                plan.converse(&message, plan.for_all_ranks(message.len()), gather, judge)?;
            }
            Post::ToPeers(letters) if letters.is_empty() => {
                return Ok(endpoint.stream.last_event());
            }
            Post::ToPeers(letters) => {
                let swap = |plan: &mut Plan<'_, '_>, mut sent: Buffer, mut answers: Buffer| {
                    for (peer, message, answer_len) in &letters {
                        plan.batch(SEND, sent.part(0, message.len()), *peer)?;
                        plan.batch(RECV, answers.part(0, *answer_len), *peer)?;
                        sent = sent.part(message.len(), usize::MAX);
                        answers = answers.part(*answer_len, usize::MAX);
                    }
                    plan.finish_batch()
                };
                let messages: Vec<_> = letters.iter().map(|(_, message, _)| &message[..]).collect();
                let answers_len = letters.iter().map(|(_, _, answer_len)| answer_len).sum();
                plan.converse(&messages.concat(), answers_len, swap, judge)?;
            }
        }
        endpoint.launch(operation, plan, self.warm)
    }
}
