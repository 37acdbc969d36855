-- Runs a batch of calls on token buckets, atomically, and returns each bucket as it was before.
-- Go works out every caller's result from that, with the same arithmetic (internal/bucket).
--
-- KEYS      the buckets
-- ARGV[1]   the plan, which internal/remote/wire.go packs:
--
--   HEADER  now       the caller's estimate of Redis's time
--           runs      how many runs follow
--           hasTakes, hasAmendments    1 if any of the steps is such
--   runs    plain takes, on keys that nothing else in the batch uses. Each run is one ASK, for
--           every key after the previous run's up to its own.
--   steps   everything else, in order. Each starts with its kind and a count. A take goes on with
--           that many ASKs, and any other step with a TARGET and that many numbers.
--
--   TARGET  key       a place in KEYS
--           field     the caller's limit, as the name of a hash field...
--           cap, capPart, gain, unit    ...and as numbers. A quota's gain is 0.
--           now       the time on the caller's own timeline, or -1 for the shared one
--   ASK     a TARGET, and then
--           cost      of one call
--           times     how many calls, one after another
--           maxWait   the longest wait that the caller accepts
--           ahead     further tokens to take, for waiters who proceed before this one
--           strict    1 to refuse a call that is earlier than the bucket's stamp
--           keepLimit 1 to leave an existing bucket under the limit that it has
--
-- ARGV[2...]  an ALMANAC for each calendar period that a quota may be in. A call that needs another is skipped.
--
--   ALMANAC calendar  its name, as a quota's field ends
--           number, start    of the period
--           count, last      of the starts of later periods, which follow
--
-- The reply is Redis's time, and then for each key one of
--
--   a SHORT value     if the key's steps need no more, and its field is the one in their first TARGET
--   OTHER, two lengths, its field and its value    The value is empty if it cannot be read,
--                                                  and the field too if the key is missing.
--
-- A bucket is a hash of one field; docs/redis.md describes it. Times are microseconds. An amount is
-- whole + part/unit tokens, and a bucket earns gain parts a microsecond. Every number is an integer
-- below 2^53.

local HEADER, TARGET, ASK = '<i7i2BB', '<i2Bc0i6i7i7i7i7', '<i2Bc0i6i7i7i7i7i6i6i7i6BB'
local SHORT = '<i6i7i7i5' -- whole, part, stamp, expiry
local OTHER = '\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0' -- as long as SHORT, and never a valid one
local MISSING = '\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0'
local TOLERANCE = 1000 -- how far a time may stray from Redis's clock
local KEYS, plan, call, try, pack, read = KEYS, ARGV[1], redis.call, redis.pcall, struct.pack, struct.unpack

-- The caller's time stands unless Redis's clock contradicts it.
local clock = call('TIME')
local seconds = clock[1] + 0
local time = seconds * 1000000 + clock[2]
local soon = seconds + 1.1 -- safely past the present, since an expiry is in whole seconds
local sharedNow, runs, hasTakes, hasAmendments, at = read(HEADER, plan, 1)
if sharedNow > time or sharedNow < time - TOLERANCE then sharedNow = time end

-- Returns the seconds that a key should live, if its bucket is needed for so many. The margin lets
-- most writes leave the expiry alone, and is wider for a key that has come back. Real time says
-- nothing about a caller's own timeline, so there it is a day.
--
-- A script that fails is not rolled back. So if the ACL forbids EXPIRE, this fails before the write.
local allows = redis.acl_check_cmd
local mayExpire = not allows
local function lifetime(key, needed, own, isNew)
  mayExpire = mayExpire or allows('EXPIRE', key, '1') or call('EXPIRE', key, '1')
  local ttl = needed < 5e9 and needed * 1.25 + (own and 86402 or 3) or 6.25e9
  return ttl < 60 and not isNew and 60 or ttl - ttl % 1
end

-- Returns a quota's period at a time, if its almanac reaches beyond a wait from then.
local MAX_PERIODS = 100
local periodOf = ARGV[2] and function(field, now, maxWait)
  local name = field:match('^..[\128-\255]*.(.*)')
  for i = 2, #ARGV do
    local calendar, number, start, count, last, ends, after = read('<Bc0i7i7i7i7i7', ARGV[i], 1)
    if calendar == name and start <= now and now < ends and (last > now + maxWait or count > MAX_PERIODS) then
      return { number = number, start = start, ends = ends, count = count, almanac = ARGV[i], startsAt = after - 7 }
    end
  end
end

----------------------------------------------------------------------------------------------------
-- Plain takes, which are nearly all calls. Whatever is unusual about a key leaves it for take(), below.

local reply = { pack('<i7', time), '' } -- with room for the first key
local unusual -- for each such key, where its ASK is in the plan
local missing -- whether the last key was, in which case the next is likely to be
local first = 1
for _ = 1, runs do
  local last, field, cap, capPart, gain, unit, now, cost, times, maxWait, _, _, _, following = read(ASK, plan, at)
  local own, latest, total, secondsPerPart = now >= 0, now, cost * times, 1e-6 / gain
  if not own then now, latest = sharedNow, time + TOLERANCE end
  local period = gain == 0 and periodOf(field, now, latest - now + maxWait) -- false unless it is a quota
  local periodPart = period and period.number * unit or 0

  for k = first, last do
    local key, value, whole, part, stamp, expiry = KEYS[k], nil, nil, nil, nil, nil
    if missing then missing = call('EXISTS', key) == 0 end
    if not missing then
      value = try('HGET', key, field)
      missing = not value and call('EXISTS', key) == 0
    end
    local size = value and #value
    if missing then
      value, whole, part, stamp, expiry = MISSING, cap, capPart, now, 0
    elseif size == 25 or size == 32 then
      if size == 32 then value = string.sub(value, 1, 25) end -- a plain take has no use for due
      whole, part, stamp, expiry = read(SHORT, value, 1)
      local valid = expiry > 0 and whole <= cap and part >= 0 and part < periodPart + unit and stamp >= 0 and stamp <= latest
      if period then whole, part = whole + (periodPart - part + part % unit) / unit * cap, part % unit end
      if now > stamp then part, stamp = part + (now - stamp) * gain, now end
      if not valid or part >= 2 ^ 52 then
        whole = nil
      else
        if part >= unit then whole, part = whole + (part - part % unit) / unit, part % unit end
        if whole >= cap and (whole > cap or part > capPart) then whole, part = cap, capPart end
      end
    end

    reply[k + 1] = value
    if period == nil then whole = nil end
    if whole and whole >= cost then
      whole = whole >= total and whole - total or whole % cost
      local needed = period and (period.ends - now) / 1e6 or ((cap - whole) * unit + capPart - part) * secondsPerPart
      local ttl = (own or soon + needed > expiry) and lifetime(key, needed, own, missing)
      call('HSET', key, field, pack(SHORT, whole, periodPart + part, stamp, ttl and seconds + ttl or expiry))
      if ttl then call('EXPIRE', key, string.format('%d', ttl)) end
    elseif not whole or own or maxWait > 0 then -- any other denial changes nothing
      unusual = unusual or {}
      unusual[k] = at
    end
  end
  first, at = last + 1, following
end

if not unusual and at > #plan then return table.concat(reply) end

----------------------------------------------------------------------------------------------------
-- Everything else. Defining a function costs Redis about as much as a plain take does, so takes
-- and amendments are defined only for a batch that has some.
--
-- A bucket is a table of rule, whole, part, stamp, due, pause and setAside, as in
-- internal/bucket/state.go. A missing key has no rule. It also holds the field and the expiry that it
-- was stored with, and whether it has changed since. A quota has the number of its period, and during
-- a call, the period itself under its rule.

local TAKE, PEEK, RESET, CHARGE, PAUSE, CANCEL, BILL, PROBE, RESUME = 1, 2, 3, 4, 5, 6, 7, 8, 9
local MAX_DEBT = 1e14
local rules = {} -- by their fields, as they are without a pause
local buckets = {} -- by the place of the key; a damaged one is false

-- Returns (a*b + c) / d and the remainder. A quotient past 2^53 is only close, which is enough.
local function mulDiv(a, b, c, d)
  local x = a * b + c
  if x < 2 ^ 52 then
    local r = x % d
    return (x - r) / d, r
  end
  local br, r = math.fmod(b, d), math.fmod(c, d)
  local bq, q = (b - br) / d, (c - r) / d
  while a > 0 do
    if a % 2 == 1 then
      a, q, r = a - 1, q + bq, r + br
      if r >= d then q, r = q + 1, r - d end
    end
    a, bq, br = a / 2, bq * 2, br * 2
    if br >= d then bq, br = bq + 1, br - d end
  end
  return q, r
end

-- Stops at the capacity. A full bucket has nothing in use, like a missing key.
local function setBalance(b, rule, whole, part)
  if whole < rule.cap or whole == rule.cap and part < rule.capPart then
    b.whole, b.part = whole, part
  else
    b.whole, b.part, b.setAside = rule.cap, rule.capPart, 0
  end
end

-- Returns when the n'th period after this one starts.
local startOf = periodOf and function(period, n) return (read('<i7', period.almanac, period.startsAt + 7 * (n - 1))) end

-- Creates a missing bucket, and refills any other.
local function open(b, callersRule, now)
  local rule, stamp = b.rule, b.stamp
  if not rule then
    b.rule, b.stamp, b.due, b.pause = callersRule, now, 0, 0
    setBalance(b, callersRule, callersRule.cap, callersRule.capPart)
  elseif now > stamp then
    local earned, part = mulDiv(now - stamp, rule.gain, b.part, rule.unit)
    if periodOf and b[rule] then earned = math.max(b[rule].number - b.period, 0) * rule.cap end
    if b.pause > 0 then b.pause = math.max(b.pause - (now - stamp), 0) end
    b.stamp = now
    setBalance(b, rule, b.whole + earned, part)
  end
  if periodOf and b[b.rule] then b.period = b[b.rule].number end
end

----------------------------------------------------------------------------------------------------
-- Storage. A value in version 1 is SHORT, or LONG where due is not the stamp. Version 2 is written
-- only while a bucket has a pause or something set aside, and for a quota, whose value may be any of
-- the three. A quota's part has the number of its period added, times the unit.

local LONG = '<i6i7i7i5i7' -- SHORT, then due
local VERSION_2 = '<i6i7i7i5i7i7i6' -- LONG, then pause and setAside

-- Returns the rule that a field stands for, if any.
local function parseRule(field)
  local quota = field:match('^\2[SC]([\128-\255]*.)[\1-\4].')
  if not quota and (#field > 34 or not field:find('^\1[sc]')) then return end
  local numbers, v, weight = {}, 0, 1
  for _, byte in ipairs({ (quota or field:sub(3)):byte(1, 32) }) do
    v, weight = v + byte % 128 * weight, weight * 128
    if byte < 128 then
      numbers[#numbers + 1] = v
      v, weight = 0, 1
    end
  end
  local cap, capPart, gain, unit = unpack(numbers)
  if quota and cap and cap >= 1 and cap <= 1e12 and #field <= 64 then
    rules[field] = { field = field, own = field:byte(2) == 67, cap = cap, capPart = 0, gain = 0, unit = 1024 }
  elseif #numbers == 4 and weight == 1 and cap <= 1e12 and capPart < unit and gain > 0 and math.max(gain, unit) <= 2 ^ 52 then
    rules[field] = { field = field, own = field:byte(2) == 99, cap = cap, capPart = capPart, gain = gain, unit = unit }
  end
  return rules[field]
end

-- Puts a key in the reply, and returns its bucket, or false if it holds something else.
local function load(k, likelyField)
  local field, value = likelyField, not missing and try('HGET', KEYS[k], likelyField)
  if not value or #value == 0 then
    missing = call('EXISTS', KEYS[k]) == 0
    if missing then
      reply[k + 1] = MISSING
      return {}
    end
    local hash = try('HGETALL', KEYS[k])
    if hash.err and not hash.err:find('WRONGTYPE') then call('HGETALL', KEYS[k]) end -- not the key's fault, so raise it
    field, value = hash[1] or '', #hash == 2 and hash[2] or ''
  end

  local size, rule, whole, part, stamp, expiry, due, pause, setAside = #value, nil, nil, nil, nil, nil, nil, 0, 0
  if size == 25 then
    rule, whole, part, stamp, expiry = rules[field] or parseRule(field), read(SHORT, value, 1)
    due = stamp
  elseif size == 32 then
    rule, whole, part, stamp, expiry, due = rules[field] or parseRule(field), read(LONG, value, 1)
  elseif size == 45 and field:byte() == 2 then
    local plain = field:find('^.[SC]') and field or '\1' .. field:sub(2)
    rule, whole, part, stamp, expiry, due, pause, setAside = rules[plain] or parseRule(plain), read(VERSION_2, value, 1)
  end
  local period = rule and rule.gain == 0 and part >= 0 and (part - part % rule.unit) / rule.unit
  if period then part = part % rule.unit end
  if not rule or expiry <= 0 or whole > rule.cap or part < 0 or part >= rule.unit or stamp < 0 or pause < 0 or setAside < 0 then
    reply[k + 1] = OTHER .. '\1\0' .. (field .. '?'):sub(1, 1)
    return false
  end
  reply[k + 1] = size == 25 and field == likelyField and value or OTHER .. string.char(#field, size) .. field .. value

  local steppedBack = stamp > time + TOLERANCE and not rule.own and not period -- Redis's clock has
  if steppedBack then
    due = math.max(due - (stamp - time), 0)
    stamp = time
  end
  return {
    rule = rule, whole = whole, part = part, stamp = stamp, due = due, pause = pause, setAside = setAside,
    period = period, field = field, expiry = expiry, changed = steppedBack,
  }
end

-- Returns the bucket, the rule and the time of a TARGET. The bucket is false if the call may not use it.
-- maxWait is nil for a call that needs no period.
local function target(k, field, cap, capPart, gain, unit, now, maxWait)
  local rule, b = rules[field], buckets[k]
  if not rule and unit > 0 then -- Inspect and Reset have none
    rule = { field = field, own = now >= 0, cap = cap, capPart = capPart, gain = gain, unit = unit }
    rules[field] = rule
  end
  if b == nil then
    b = load(k, field)
    buckets[k] = b
  end
  local stored = b and b.rule
  if stored ~= rule and stored and rule and stored.own ~= rule.own then b = false end
  if now < 0 then now = sharedNow end
  if b and (periodOf or b.period) and rule and maxWait then
    for _, r in ipairs({ rule, stored }) do
      if b and r.gain == 0 then
        local period = periodOf and periodOf(r.field, stored and math.max(now, b.stamp) or now, maxWait)
        if period then b[r] = period else b = false end
      end
    end
  end
  return b, rule, now
end

----------------------------------------------------------------------------------------------------
-- Taking, as in internal/bucket/take.go

local take
if hasTakes == 1 or unusual then
  -- Returns the balance under another limit, with as much in use as before, and what is set aside.
  local function under(b, rule)
    local old = b.rule
    local used, usedPart = old.cap - b.whole, old.capPart - b.part
    if usedPart < 0 then used, usedPart = used - 1, usedPart + old.unit end
    local whole, part = rule.cap - used, rule.capPart - mulDiv(usedPart, rule.unit, old.unit - 1, old.unit)
    if part < 0 then whole, part = whole - 1, part + rule.unit end

    local lowest = -math.max(rule.cap, 1)
    if rule.cap >= old.cap then lowest = math.min(lowest, whole) end
    whole = whole - b.setAside
    return math.max(whole, lowest), part, math.min(math.max(lowest - whole, 0), MAX_DEBT)
  end

  -- Returns how many of a quota's periods start within a wait, as far as its almanac goes.
  local startsIn = periodOf and function(b, wait)
    local period, n = b[b.rule], 0
    while n < period.count and startOf(period, n + 1) <= b.stamp + wait do n = n + 1 end
    return n
  end

  -- Returns the balance, less what would overflow before a wait ends.
  local function usable(b, wait)
    local rule = b.rule
    local earned, earnedPart = mulDiv(wait, rule.gain, 0, rule.unit)
    if b[rule] then earned = startsIn(b, wait) * rule.cap end
    local whole, part = rule.cap - earned, rule.capPart - earnedPart
    if part < 0 then whole, part = whole - 1, part + rule.unit end
    if whole < -MAX_DEBT then whole, part = -MAX_DEBT, 0 end
    if whole < b.whole or whole == b.whole and part < b.part then return whole, part end
    return b.whole, b.part
  end

  -- Brings the bucket up to date, and returns how long the ask has to wait, or false if it is denied.
  local function quote(b, ask)
    local cost = ask.cost
    open(b, ask.rule, ask.now)
    if b.rule ~= ask.rule and not ask.keepLimit then
      local whole, part, setAside = under(b, ask.rule)
      if cost > 0 or setAside <= b.setAside then
        b.rule, b.whole, b.part, b.setAside = ask.rule, whole, part, setAside
        b.period = b[b.rule] and b[b.rule].number
      end
    end
    if cost == 0 then return 0 end

    local rule, whole, part, wait = b.rule, b.whole, b.part, b.pause
    if wait > 0 then whole, part = usable(b, wait) end
    local lacking, period = ask.ahead + cost - whole, periodOf and b[rule]
    if lacking > 0 and period then
      local periods = mulDiv(lacking, 1, rule.cap - 1, rule.cap)
      if periods > period.count then return false end
      wait = math.max(wait, startOf(period, periods) - b.stamp)
    elseif lacking > 0 then
      wait = math.max(wait, (mulDiv(lacking - 1, rule.unit, rule.unit - part + rule.gain - 1, rule.gain)))
    end
    if period and wait > 0 and startsIn(b, wait) > MAX_PERIODS then return false end
    return wait <= ask.maxWait and cost <= rule.cap and b.whole > -MAX_DEBT and wait
  end

  -- Charges for the call that was quoted, and for as many of its repeats as there are tokens for.
  local function grant(b, ask)
    local idle = periodOf and b[b.rule] and ask.wait or b.pause -- a quota's unused tokens do not carry over
    if idle > 0 then b.whole, b.part = usable(b, idle) end
    local calls = ask.times > 1 and math.min(ask.times, math.floor(b.whole / ask.cost)) or 1
    b.whole, b.due = b.whole - ask.ahead - ask.cost * calls, b.stamp + ask.wait
    if ask.wait == 0 then b.setAside = 0 end
    b.changed = true
  end

  -- Runs count ASKs, and charges all or none. Returns where they end. A run's ASK needs its key given.
  local asks = {}
  function take(at, count, givenKey)
    local valid, granted = true, true
    for i = 1, count do
      local k, field, cap, capPart, gain, unit, when, cost, times, maxWait, ahead, strict, keepLimit, following = read(ASK, plan, at)
      local b, rule, now = target(givenKey or k, field, cap, capPart, gain, unit, when, maxWait)
      valid, at = valid and b and not (strict == 1 and b.rule and now < b.stamp), following
      local ask = asks[i] or { bucket = 0, rule = 0, now = 0, cost = 0, times = 0, maxWait = 0, ahead = 0, keepLimit = 0, wait = 0 }
      ask.bucket, ask.rule, ask.now, ask.cost, ask.times = b, rule, now, cost, times
      ask.maxWait, ask.ahead, ask.keepLimit, asks[i] = maxWait, ahead, keepLimit == 1, ask
    end
    if not valid then return at end

    for i = 1, count do
      local ask = asks[i]
      local b = ask.bucket
      ask.wait = quote(b, ask)
      granted = granted and ask.wait
      -- A mere refill need not be stored, unless callers keep their own time.
      if ask.rule.own or b.field and b.field ~= b.rule.field then b.changed = true end
    end
    for i = 1, granted and count or 0 do
      local ask = asks[i]
      if ask.cost > 0 then grant(ask.bucket, ask) end
    end
    return at
  end
end

----------------------------------------------------------------------------------------------------
-- Amending, as in internal/bucket/amend.go

local lapsed, charge, cancel, bill
if hasAmendments == 1 then
  function lapsed(b, takenFor)
    local period = b[b.rule]
    return period and takenFor ~= 0 and (takenFor < period.start or takenFor < period.ends and b.due >= period.ends)
  end

  -- Takes an amount, but does not push the balance below floor. A negative amount is a refund.
  function charge(b, takenUnder, amount, amountPart, floor)
    local rule, before = b.rule, b.whole
    if amount < 0 and rule ~= takenUnder then
      local repaid = math.min(b.setAside, amountPart > 0 and -amount - 1 or -amount)
      b.setAside, amount = b.setAside - repaid, amount + repaid
    end
    local whole, part = before - amount, b.part - amountPart
    if part < 0 then whole, part = whole - 1, part + rule.unit end
    if whole >= floor or amount < 0 then
      setBalance(b, rule, whole, part)
    elseif before >= floor then
      setBalance(b, rule, floor, 0)
    end
  end

  function cancel(b, takenUnder, tokens, due, prevDue, lessEarned, forfeit, takenFor)
    local whole, part = -tokens, 0
    if lapsed(b, takenFor) then
      return
    elseif b.due == due then -- no call proceeds after it
      b.due = prevDue
      if due > b.stamp then whole = whole - forfeit end
    elseif b.due > b.stamp or due > b.stamp then -- others were told their turns on the strength of it
      return
    elseif lessEarned == 1 then
      whole, part = mulDiv(b.stamp - due, b.rule.gain, 0, b.rule.unit)
      whole = whole - math.min(tokens, b.rule.cap)
    end
    if whole < 0 then charge(b, takenUnder, whole, part, -MAX_DEBT) end
  end

  function bill(b, takenUnder, now, ifLost, ifLostPart, admitted, admittedPart, floor, settled, pause, marked, markStamp, markWhole)
    local lost = not b.rule
    local passed = marked == 1 and (lost or b.stamp > markStamp or b.stamp == markStamp and b.whole ~= markWhole)
    open(b, takenUnder, now)
    if lost then setBalance(b, takenUnder, ifLost, ifLostPart) end
    if passed then return end
    local part = mulDiv(admittedPart, b.rule.unit, takenUnder.unit - 1, takenUnder.unit)
    if part == b.rule.unit then admitted, part = admitted + 1, 0 end
    charge(b, takenUnder, admitted, part, math.max(floor, -b.rule.cap))
    charge(b, takenUnder, settled, 0, -MAX_DEBT)
    b.pause = math.max(b.pause, pause)
  end
end

----------------------------------------------------------------------------------------------------
-- Run the steps, then store what they have changed.

-- Fails if the ACL forbids HDEL, before an HSET leaves a hash with two fields.
local function checkHDEL(key)
  if allows and not allows('HDEL', key, '') then call('HDEL', key, '') end
end

if unusual then
  for k, askAt in pairs(unusual) do take(askAt, 1, k) end
end
while at <= #plan do
  local kind, count = plan:byte(at, at + 1)
  if kind == TAKE then
    at = take(at + 2, count)
  else
    local k, field, cap, capPart, gain, unit, when, numbers = read(TARGET, plan, at + 2)
    local b, rule, now = target(k, field, cap, capPart, gain, unit, when, kind ~= PEEK and 0 or nil)
    if b and kind == PROBE then -- it needs all that a take does, and leaves nothing behind
      lifetime(KEYS[k], 0)
      checkHDEL(KEYS[k])
      call('HSET', KEYS[k], '', '')
      call('HDEL', KEYS[k], '')
    elseif b and kind == RESUME then
      b.pause, b.changed = 0, true
    elseif b and kind ~= PEEK then
      if kind ~= RESET and kind ~= BILL then open(b, rule, now) end
      if kind == RESET then b.rule = nil
      elseif kind == CHARGE then
        local tokens, takenFor = read('<i7i7', plan, numbers)
        if tokens > 0 or not lapsed(b, takenFor) then charge(b, rule, tokens, 0, -MAX_DEBT) end
      elseif kind == PAUSE then b.pause = math.max(b.pause, (read('<i7', plan, numbers)))
      elseif kind == CANCEL then cancel(b, rule, read('<i7i7i7i7i7i7', plan, numbers))
      elseif kind == BILL then bill(b, rule, now, read('<i7i7i7i7i7i7i7i7i7i7', plan, numbers))
      end
      b.changed = true
    end
    at = numbers + 7 * count
  end
end

for k, b in pairs(buckets) do
  if b and b.changed then
    local rule, whole, part, stamp, due, pause, setAside = b.rule, b.whole, b.part, b.stamp, b.due, b.pause, b.setAside
    local field = rule and rule.field
    if rule then
      local format, needed = due == stamp and SHORT or LONG, ((rule.cap - whole) * rule.unit + rule.capPart - part) / rule.gain
      if rule.gain == 0 then -- a month is at most 32 days, a week 8, a day 26 hours and an hour 2
        local period, longest = b[rule], ({ 2, 26, 192, 768 })[rule.field:match('^..[\128-\255]*.(.)'):byte()] * 3.6e9
        needed = period and whole < rule.cap and period.ends - stamp + math.ceil(math.max(-whole, 0) / rule.cap) * longest or 0
        part = b.period * rule.unit + part
      end
      if pause > 0 or setAside > 0 then field, format, needed = '\2' .. rule.field:sub(2), VERSION_2, math.max(needed, pause) end
      local ttl = (rule.own and (rule.gain > 0 or b[rule]) or soon + needed / 1e6 > (b.expiry or 0)) and lifetime(KEYS[k], needed / 1e6, rule.own, not b.field)
      if b.field ~= field and b.field then checkHDEL(KEYS[k]) end
      call('HSET', KEYS[k], field, pack(format, whole, part, stamp, ttl and seconds + ttl or b.expiry, due, pause, setAside))
      if ttl then call('EXPIRE', KEYS[k], string.format('%d', ttl)) end
    end
    if b.field ~= field and b.field then call('HDEL', KEYS[k], b.field) end
  end
end
return table.concat(reply)
