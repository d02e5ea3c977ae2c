// Run by test_javascript.py, which gives it a running SANDBOX, and an IMAGE in a local registry.

import assert from 'node:assert/strict'
import { randomBytes } from 'node:crypto'
import { mkdir, writeFile } from 'node:fs/promises'
import { after, test } from 'node:test'
import { setTimeout as sleep } from 'node:timers/promises'

import {
  AuthenticationError,
  CommandExitError,
  FileType,
  FilesystemEventType,
  NotFoundError,
  Sandbox,
  Template,
  TimeoutError,
  Volume,
  waitForPort,
} from 'e2b'

const patiently = { requestTimeoutMs: 600_000 }
const box = await Sandbox.connect(process.env.SANDBOX, patiently)
const made = []
after(() => Promise.all(made.map((each) => each.kill())))

async function create(options = {}) {
  made.push(await Sandbox.create({ ...patiently, timeoutMs: 900_000, ...options }))
  return made.at(-1)
}

async function eventually(check) {
  for (const deadline = Date.now() + 120_000; !(await check()); await sleep(200)) {
    assert.ok(Date.now() < deadline, `still false: ${check}`)
  }
}

async function drain(pages) {
  const items = []
  while (pages.hasNext) items.push(...(await pages.nextItems()))
  return items
}

const output = async (sandbox, ...command) => (await sandbox.commands.run(...command)).stdout.trim()
const ids = (sandboxes) => sandboxes.map((each) => each.sandboxId).sort()
const state = async (sandbox) => (await sandbox.getInfo()).state

test('a sandbox is created, described, listed, given terms and killed', async () => {
  const metadata = { 'js key': 'a&b=c %é' }
  const first = await create({ metadata, envs: { GREETING: 'hi' } })
  const second = await create({ metadata, allowInternetAccess: false })
  const info = await first.getInfo()
  assert.deepEqual([info.state, info.metadata, info.memoryMB], ['running', metadata, 256])
  assert.equal(await output(first, 'echo $GREETING $(whoami) $PWD'), 'hi user /home/user')

  const pages = Sandbox.list({ query: { metadata, state: ['running'] }, limit: 1 })
  assert.equal((await pages.nextItems()).length, 1)
  assert.equal((await drain(pages)).length, 1)
  assert.deepEqual(ids(await drain(Sandbox.list({ query: { metadata } }))), ids([first, second]))

  await first.setTimeout(7_200_000)
  assert.ok((await first.getInfo()).endAt - info.endAt > 6_000_000)
  await first.updateNetwork({ denyOut: ['0.0.0.0/0'] })
  assert.deepEqual((await first.getInfo()).network.denyOut, ['0.0.0.0/0'])
  await eventually(async () => (await first.getMetrics()).length)
  const [metrics] = await first.getMetrics()
  assert.ok(metrics.memUsed > 0 && metrics.memUsed < metrics.memTotal && metrics.diskTotal > 0)

  const doomed = await second.commands.run('sleep 600', { background: true, timeoutMs: 0 })
  const interrupted = assert.rejects(doomed.wait(), /TimeoutError.*killed or reached its end of life/)
  assert.deepEqual([await second.kill(), await second.kill()], [true, false])
  await interrupted
  assert.deepEqual([await first.isRunning(), await second.isRunning()], [true, false])
  await assert.rejects(Sandbox.connect(second.sandboxId), NotFoundError)
  await first.kill()
})

test('a sandbox is paused, forked and saved', async () => {
  const parent = await create()
  await parent.files.write('kept', 'yes')
  const { pid } = await parent.commands.run('sleep 600', { background: true, timeoutMs: 0 })
  const runs = async (sandbox) => (await sandbox.commands.list()).some((p) => p.pid === pid)

  assert.deepEqual([await parent.pause(), await parent.pause()], [true, false])
  assert.deepEqual([await state(parent), await parent.isRunning()], ['paused', false])
  await parent.connect()
  assert.ok(await runs(parent))

  const children = await parent.fork({ count: 2, timeoutMs: 600_000, ...patiently })
  made.push(...children)
  await children[0].files.write('kept', 'changed')
  assert.equal(await children[1].files.read('kept'), 'yes')
  assert.ok(await runs(children[1]))
  await Promise.all(children.map((child) => child.kill()))

  const { snapshotId } = await parent.createSnapshot({ name: 'js/saved', ...patiently })
  assert.deepEqual((await drain(parent.listSnapshots())).map((s) => s.snapshotId), [snapshotId])
  const restored = await create({ template: snapshotId })
  assert.equal(await restored.files.read('kept'), 'yes')
  await restored.kill()
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true)
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), false)

  await parent.pause({ keepMemory: false, ...patiently })
  await parent.connect(patiently)
  assert.deepEqual([await parent.files.read('kept'), await runs(parent)], ['yes', false])
  await parent.kill()
})

test('at its timeout a sandbox is killed, or is paused until traffic wakes it', async () => {
  const brief = await create({ timeoutMs: 1000 })
  const dozing = await create({
    timeoutMs: 1000,
    lifecycle: { onTimeout: 'pause', autoResume: true },
  })
  await eventually(async () => !(await brief.isRunning()) && (await state(dozing)) === 'paused')
  assert.equal(await output(dozing, 'echo awake'), 'awake')
  await dozing.kill()
})

test('a wrong key and what aenv lacks are refused', async () => {
  await assert.rejects(Sandbox.create({ apiKey: `e2b_${'0'.repeat(40)}` }), AuthenticationError)
  await assert.rejects(Volume.create('any'), /does not support/)
  await assert.rejects(Sandbox.create('base', { mcp: {} }), /does not support/)
})

test('commands stream, fail and time out', async () => {
  const heard = { out: '', err: '' }
  const result = await box.commands.run('echo "$A é" $(whoami) $PWD; echo no >&2', {
    envs: { A: 'a' },
    cwd: '/etc',
    user: 'root',
    onStdout: (text) => void (heard.out += text),
    onStderr: (text) => void (heard.err += text),
  })
  assert.deepEqual(heard, { out: 'a é root /etc\n', err: 'no\n' })
  assert.deepEqual([result.exitCode, result.stdout], [0, heard.out])
  assert.equal((await output(box, 'seq 100000')).split('\n').length, 100000)
  const exitedWith3 = (error) => error instanceof CommandExitError && error.exitCode === 3
  await assert.rejects(box.commands.run('exit 3'), exitedWith3)
  await assert.rejects(box.commands.run('sleep 600', { timeoutMs: 500 }), TimeoutError)
  await assert.rejects(box.commands.run('true', { user: 'nobody-here' }), AuthenticationError)
})

test('a command takes input, and can be found again and killed', async () => {
  const lasting = { background: true, timeoutMs: 0 }
  const cat = await box.commands.run('cat', { ...lasting, stdin: true })
  await cat.sendStdin('one\n')
  await eventually(() => cat.stdout === 'one\n')
  await cat.disconnect()
  const again = await box.commands.connect(cat.pid, { timeoutMs: 0 })
  await box.commands.sendStdin(cat.pid, 'two\n')
  await box.commands.closeStdin(cat.pid)
  assert.match((await again.wait()).stdout, /two\n$/)

  const sleeper = await box.commands.run('sleep 601', lasting)
  const listed = (await box.commands.list()).find((each) => each.pid === sleeper.pid)
  assert.equal(listed.args.at(-1), 'sleep 601')
  assert.equal(await sleeper.kill(), true)
  await assert.rejects(sleeper.wait(), CommandExitError)
  assert.equal(await box.commands.kill(999_999), false)
  await assert.rejects(box.commands.connect(999_999), NotFoundError)
})

test('a terminal is typed into, resized and found again', async () => {
  let screen = ''
  const watching = { onData: (data) => void (screen += Buffer.from(data)), timeoutMs: 0 }
  const terminal = await box.pty.create({ cols: 80, rows: 24, ...watching })
  const type = (text) => box.pty.sendInput(terminal.pid, Buffer.from(text))
  await type('stty size\n')
  await eventually(() => screen.includes('24 80'))
  await terminal.disconnect()
  const again = await box.pty.connect(terminal.pid, watching)
  await box.pty.resize(terminal.pid, { cols: 100, rows: 30 })
  await type('stty size; exit\n')
  assert.equal((await again.wait()).exitCode, 0)
  assert.match(screen, /30 100/)

  const other = await box.pty.create({ cols: 80, rows: 24, ...watching })
  assert.equal(await box.pty.kill(other.pid), true)
  await assert.rejects(other.wait(), CommandExitError)
})

test('files are written and read in every form', async () => {
  const { files } = box
  const data = randomBytes(300_000)
  const written = await files.write('js/é b.txt', 'text')
  assert.deepEqual([written.name, written.path], ['é b.txt', '/home/user/js/é b.txt'])
  assert.equal(await files.read(written.path), 'text')
  for (const options of [{}, { gzip: true }, { useOctetStream: true }]) {
    for (const body of [new Uint8Array(data).buffer, new Blob([data]), new Blob([data]).stream()]) {
      await files.remove('js/data')
      await files.write('js/data', body, options)
      assert.ok(data.equals(await files.read('js/data', { format: 'bytes', ...options })))
    }
  }
  for (const format of ['blob', 'stream']) {
    const body = await files.read('js/data', { format })
    assert.ok(data.equals(Buffer.from(await new Response(body).arrayBuffer())))
  }
  const several = await files.writeFiles([
    { path: 'js/deep/one', data: '1' },
    { path: '/tmp/js-empty', data: '' },
  ])
  assert.deepEqual(several.map((each) => each.path), ['/home/user/js/deep/one', '/tmp/js-empty'])
  assert.equal(await files.read('/tmp/js-empty'), '')
  await assert.rejects(files.read('js/missing'), NotFoundError)
})

test('files are described, listed, moved and removed', async () => {
  const { files } = box
  const metadata = { origin: 'a test' }
  assert.deepEqual([await files.makeDir('tree/a'), await files.makeDir('tree/a')], [true, false])
  const written = await files.write('tree/a/f', 'four', { metadata })
  const info = await files.getInfo('tree/a/f')
  assert.deepEqual(
    [info.type, info.size, info.owner, info.permissions, info.metadata, written.metadata],
    [FileType.FILE, 4, 'user', '-rw-r--r--', metadata, metadata],
  )
  assert.equal((await files.rename('tree/a/f', 'tree/a/g')).name, 'g')
  const names = async (depth) => (await files.list('tree', { depth })).map((each) => each.name)
  assert.deepEqual([await names(1), await names(2)], [['a'], ['a', 'g']])
  await files.remove('tree')
  assert.deepEqual([await files.exists('tree'), await files.exists('.')], [false, true])
})

test('a folder is watched', async () => {
  const events = []
  await box.files.makeDir('watched/inner')
  const options = { recursive: true, includeEntry: true, timeoutMs: 0 }
  const watch = await box.files.watchDir('watched', (event) => void events.push(event), options)
  const saw = (type) => events.find((event) => event.type === type && event.name === 'inner/f')
  await box.files.write('watched/inner/f', 'x')
  await eventually(() => saw(FilesystemEventType.WRITE))
  assert.equal(saw(FilesystemEventType.WRITE).entry.path, '/home/user/watched/inner/f')
  await box.files.remove('watched/inner/f')
  await eventually(() => saw(FilesystemEventType.REMOVE))
  await watch.stop()
  await assert.rejects(box.files.watchDir('unwatchable', () => {}), NotFoundError)
})

test('a signed URL opens one file, for a while', async () => {
  const body = new FormData()
  body.append('file', new Blob(['signed']), 'any')
  const upload = await box.uploadUrl('js-signed', { useSignatureExpiration: 600 })
  assert.equal((await fetch(upload, { method: 'POST', body })).status, 200)
  const download = await box.downloadUrl('js-signed')
  assert.equal(await (await fetch(download)).text(), 'signed')
  assert.equal((await fetch(download.replace('js-signed', '.bashrc'))).status, 401)
  const expired = await box.downloadUrl('js-signed', { useSignatureExpiration: -10 })
  assert.equal((await fetch(expired)).status, 401)
})

test('a template is built with files and a service, and is tagged', async () => {
  await mkdir('site/css', { recursive: true })
  await writeFile('site/index.html', 'served')
  await writeFile('site/css/a.css', 'styled')
  const template = Template({ fileContextPath: process.cwd() })
    .fromImage(process.env.IMAGE)
    .setWorkdir('/www')
    .copy('site/*', '.')
    .setEnvs({ WORD: 'logged' })
    .runCmd('echo $WORD')
    .setStartCmd('httpd -f -p 8000', waitForPort(8000))
  const log = []
  const onBuildLogs = (entry) => log.push(entry.message)
  const built = await Template.build(template, 'js:v1', { tags: ['old'], onBuildLogs })
  assert.ok(log.includes('logged'))
  assert.equal((await Template.getBuildStatus(built)).status, 'ready')
  assert.deepEqual([await Template.exists('js'), await Template.exists('js-none')], [true, false])

  assert.equal((await Template.assignTags('js:v1', 'default')).buildId, built.buildId)
  await Template.removeTags('js', 'old')
  assert.deepEqual((await Template.getTags('js')).map((each) => each.tag), ['default', 'v1'])

  const web = await create({ template: 'js' })
  const headers = { 'E2b-Sandbox-Id': web.sandboxId, 'E2b-Sandbox-Port': '8000' }
  const page = await fetch(`${process.env.E2B_SANDBOX_URL}/css/a.css`, { headers })
  assert.equal(await page.text(), 'styled')
  assert.equal((await web.files.getInfo('/www/index.html')).owner, 'user')
  assert.equal(await output(web, 'echo $(whoami) $PWD'), 'user /www')
  await assert.rejects(Template.build(Template().fromTemplate('js:none'), 'js'), /js:none/)
})
