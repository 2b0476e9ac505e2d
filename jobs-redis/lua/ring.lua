-- Ends the blocking read of one listener. The marker expires, in case the listener has gone.
--
-- KEYS[1]  the listener's bell
-- ARGV[1]  its lifetime in seconds
--
-- Sent twice, it may end a second read, which is then made again.

-- A removal first, so that this works on a full server.
redis.call('DEL', KEYS[1])
redis.call('ZADD', KEYS[1], 0, '')
return redis.call('EXPIRE', KEYS[1], ARGV[1])
