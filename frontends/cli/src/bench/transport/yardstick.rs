//! What a transfer is held against: a memcpy, and between nodes one plain TCP stream.

use std::hint::black_box;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ray_ascend::ray::Ray;

use crate::workload::PAGE;

const LONGEST_SILENCE: Duration = Duration::from_secs(60);

pub(super) fn page_sum(bytes: &[u8]) -> usize {
    bytes.iter().step_by(PAGE).map(|&byte| usize::from(byte)).sum()
}

/// Resident buffers and a connection, which are made on first use.
#[derive(Default)]
pub(super) struct Yardstick {
    source: Vec<u8>,
    target: Vec<u8>,
    listener: Option<TcpListener>,
    link: Option<TcpStream>,
}

impl Yardstick {
    /// One thread's copy, and then a reader's look at it.
    pub(super) fn time_memcpy(&mut self, bytes: usize, mark: u8) -> f64 {
        self.source.clear();
        self.source.resize(bytes, mark);
        self.target.resize(bytes, 1);
        let start = Instant::now();
        self.target.copy_from_slice(black_box(&self.source));
        black_box(page_sum(&self.target));
        start.elapsed().as_secs_f64()
    }

    pub(super) fn listen(&mut self) -> Result<SocketAddr> {
        let ray = Ray::current().context("this is no actor")?;
        Ok(self.listener.insert(TcpListener::bind((ray.node_address(), 0))?).local_addr()?)
    }

    pub(super) fn connect(&mut self, sender: SocketAddr) -> Result<()> {
        self.link = Some(TcpStream::connect(sender)?);
        Ok(())
    }

    /// Sends the last memcpy's source, once the reader asks for it.
    pub(super) fn send(&mut self) -> Result<()> {
        if let Some(listener) = self.listener.take() {
            self.link = Some(listener.accept()?.0);
        }
        let mut link = self.link()?;
        link.read_exact(&mut [0])?;
        Ok(link.write_all(&self.source)?)
    }

    pub(super) fn time_receiving(&mut self, bytes: usize) -> Result<f64> {
        self.target.resize(bytes, 1);
        let (mut link, start) = (self.link()?, Instant::now());
        link.write_all(&[0])?;
        link.read_exact(&mut self.target)?;
        black_box(page_sum(&self.target));
        Ok(start.elapsed().as_secs_f64())
    }

    fn link(&self) -> Result<TcpStream> {
        let link = self.link.as_ref().context("the two ends are not connected")?;
        link.set_read_timeout(Some(LONGEST_SILENCE))?;
        link.set_write_timeout(Some(LONGEST_SILENCE))?;
        Ok(link.try_clone()?)
    }
}
